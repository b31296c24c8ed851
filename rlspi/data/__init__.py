"""What a learner keeps of its samples, in bounded memory."""
