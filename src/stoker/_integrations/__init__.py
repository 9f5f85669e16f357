"""stoker inside other tools: `stoker run`, Lightning, Accelerate, Ray."""
