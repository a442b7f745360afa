project:
  output-dir: _docs

website:
  title: "geolip"
  description: "GeoLIP and TetherGate in PyTorch, as a tutorial that is also the library"
