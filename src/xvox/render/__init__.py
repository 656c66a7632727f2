"""The GPU raymarcher. `renderer.Renderer` draws a `scene.Scene` with the other modules here."""
