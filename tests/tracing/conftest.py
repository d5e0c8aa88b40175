from language.fixtures import evaluate, execute, execute_once  # noqa: F401
