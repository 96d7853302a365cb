- id: seatrial
  name: Seatrial
  description: Checks what the operator upgrades in a commit do to the objects in the repository.
  entry: seatrial check
  args: [--changed-since=HEAD]
  language: python
  pass_filenames: false
  # A commit that only deletes a file can remove a CRD.
  always_run: true
  # A warning does not fail the hook, and must still be seen.
  verbose: true
  stages: [pre-commit]
  minimum_pre_commit_version: 3.2.0
