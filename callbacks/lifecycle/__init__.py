"""What every run's Trainer has: checkpoints that survive pre-emption, and a record of speed."""
