"""Using a trained model: loading it from a run's folder, predicting, and exporting."""

from fedflock.trained.model import Prediction, TrainedModel, load_model

__all__ = ["Prediction", "TrainedModel", "load_model"]
