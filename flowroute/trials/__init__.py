"""Trial runs on a copy of a user's model, which leave the model and the process as they are."""
