"""What users write and store: the Upgrade file, the plan, its signatures and the record."""
