"""What an application gives: the regions of its first stage, each with the answer of its second."""
