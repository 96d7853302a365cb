import tempfile

from seatrial.programs.scratch import remove_abandoned_folders


def test_a_command_starts_where_no_folder_can_be_written(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/proc/none"])
    remove_abandoned_folders()
    assert tempfile.tempdir is None
