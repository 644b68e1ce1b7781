"""What guided backprop needs of the backend besides `backend/interface`. `base.py` lists it."""

from keras_extgrad import backend

from . import base

framework = backend.load(base.Relus)
