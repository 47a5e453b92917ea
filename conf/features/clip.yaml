# CLIP's image encoder, for use alongside the backbone.
clip:
  kind: backbone
  weight: 0.3
  kernel: ${kernel}
  backbone:
    library: timm
    name: vit_base_patch16_clip_quickgelu_224.openai
    published: open_clip_model.safetensors # timm would load a pickle
    weights: null
    size: 224
    view: ${backbone.view}
    pooling: extremes
    precision: ${backbone.precision}
