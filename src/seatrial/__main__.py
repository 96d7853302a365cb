from seatrial.cli.main import run

run()
