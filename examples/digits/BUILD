load("//tests:pytest.bzl", "pytest")

pytest(
    name = "train_test",
    srcs = ["test_train.py"],
    data = [
        "prepare.py",
        "train",
    ],
)
