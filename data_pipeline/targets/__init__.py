"""What a frame teaches: occupancy from LiDAR, language from a teacher."""
