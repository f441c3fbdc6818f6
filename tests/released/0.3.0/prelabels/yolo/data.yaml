names:
  0: square
  1: triangle
  2: disc
