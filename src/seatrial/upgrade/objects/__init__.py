"""What happens to one object on the way to a release, and on the way back."""
