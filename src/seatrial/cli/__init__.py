"""The command line. It parses, draws and exits; the logic lives below."""
