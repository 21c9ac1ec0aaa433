"""The loop over tiles of rows that sampling, variational inference and prediction share."""
