"""A readable Vision Transformer for your own photo folders."""

from quickvit.commands.from_python import train
from quickvit.inference.predictor import Classifier, Prediction
from quickvit.messages import Stopped, UserError

__all__ = ["Classifier", "Prediction", "Stopped", "UserError", "train"]
