"""`seatrial inventory`: the operators of each cluster, and what will hurt at their next upgrade. It only reads."""
