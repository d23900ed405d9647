"""A readable Vision Transformer for your own photo folders."""

from quickvit.inference.predictor import Classifier, Prediction
from quickvit.messages import UserError

__all__ = ["Classifier", "Prediction", "UserError"]
