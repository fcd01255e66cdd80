"""Teaching from the camera: capturing images for a dataset, and exporting them."""
