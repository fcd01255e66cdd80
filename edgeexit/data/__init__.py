"""Reading images, videos, datasets and label files, and the pixel formats of camera frames."""
