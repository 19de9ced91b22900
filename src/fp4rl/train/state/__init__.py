"""What training changes and a checkpoint keeps: the master weights and their optimizer."""
