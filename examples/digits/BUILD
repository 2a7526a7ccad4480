load("//tests:pytest.bzl", "pytest")

pytest(
    name = "train_test",
    srcs = ["test_train.py"],
    data = [
        "in_python.py",
        "prepare.py",
        "train",
    ],
)
