from workbench.lab.races.race import Contender, exported  # noqa: F401
