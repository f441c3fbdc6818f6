"""The set-prediction loss and its classification, box and mask terms."""
