"""What a change between two CRDs can break, judged from their text alone."""
