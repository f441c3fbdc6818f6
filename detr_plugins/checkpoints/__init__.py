"""Reading, converting and writing checkpoints, of this package and of other projects."""
