"""SaFRO beside the learners that teams use today, on the same logs and targets."""
