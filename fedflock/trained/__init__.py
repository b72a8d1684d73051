"""Using a trained model: loading it from a run's folder, predicting, and exporting."""
