from seatrial.cli.main import main

main()
