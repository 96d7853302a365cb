"""A private kube-apiserver, and the questions that are put to it."""
