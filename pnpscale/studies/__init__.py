"""Many runs that answer one question: their arms, statistics and verdict. Nothing here starts a process."""
