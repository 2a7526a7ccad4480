channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pytorch-cpu=2.10.0
  - torchvision=0.25.0=cpu*
  - transformers=5.17.0
  - timm=1.0.27
  - safetensors=0.8.0
  - scikit-learn=1.9.1
  - nanobind=2.12.0
  - pytest=9.1.1
  - ruff=0.16.9
  - mypy=1.20.0
  - pip
  - pip:
      - accelerate==1.16.0 # For peft.
      - expecttest==0.3.0
      - nvidia-cudnn-frontend==1.23.0 # For its C++ headers.
      - peft==0.22.0
