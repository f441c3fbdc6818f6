"""One module for each label format.

Each has `discover_files`. COCO, YOLO and LabelMe also have `serialize_labels`.
"""
