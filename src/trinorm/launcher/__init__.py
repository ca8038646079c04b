"""What `trinorm run` leaves in the processes of a command, to patch the models that they call."""
