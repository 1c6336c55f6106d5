from megatron_fp4.cli import main

main()
