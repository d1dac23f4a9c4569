"""The contenders of bench_field.py. Each module is a command, run in the environment that peers.sh builds."""
