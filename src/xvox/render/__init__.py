"""The GPU side: atlas, page table and raymarcher."""
