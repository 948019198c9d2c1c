fn main() -> std::process::ExitCode {
    keystile::main()
}
