from tests.end_to_end.conftest import convnet, convnet_plan, export, pictures, stack  # noqa: F401
