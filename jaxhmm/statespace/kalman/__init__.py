"""Square-root Kalman recursions, which need no inverse of the noise and allow a flat start."""
