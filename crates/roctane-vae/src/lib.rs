//! VAE models, their file formats and exact tiling on Roctane.
