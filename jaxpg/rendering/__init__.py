"""Videos of episodes. `renderers.render_states` selects a renderer and returns a `video.Video`."""
