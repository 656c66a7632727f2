"""``da.vox``. Each member delegates, and imports the heavy layers only when it is called."""
