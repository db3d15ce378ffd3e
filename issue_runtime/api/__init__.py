"""What users hold and are handed. None of it knows how a run is carried out."""
