"""What an upgrade changes (diff), and what that does to objects (check)."""
