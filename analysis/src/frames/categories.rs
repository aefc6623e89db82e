//! The built-in rules that decide whose code a frame is, from its module and its namespace.

use std::sync::LazyLock;

use fleetcap_protocol::model::Runtime;
use rustc_hash::FxHashSet;

use super::known_code::*;
use crate::model::{Category, ProcessInfo, get_file_name};

/// No known namespace has more components.
const MAX_NAMESPACE_DEPTH: usize = 4;

type WordSet = FxHashSet<&'static str>;

pub(super) fn get_default_category(name: &str, module: &str, process: &ProcessInfo) -> Category {
    let file_name = get_file_name(module).to_ascii_lowercase();
    let has_extension =
        |extensions: &[&str]| extensions.iter().any(|extension| file_name.ends_with(extension));
    // The name of the empty stack is merged into that of unknown frames.
    let is_unnamed = name.is_empty() || name.starts_with('[');
    if file_name.starts_with("[kernel")
        || file_name.starts_with("vmlinu")
        || has_extension(&[".ko", ".ko.xz", ".ko.zst", ".sys", "ntoskrnl.exe"])
        || name.ends_with("_[k]")
    {
        Category::Kernel
    } else if has_extension(&[".py"]) || module.starts_with("<frozen") {
        get_python_category(module)
    } else if let Some((_, location)) = name.rsplit_once(" (").filter(|_| name.contains(".py")) {
        get_python_category(location)
    } else if has_extension(&[".go", ".s"])
        || (is_go_process(process) && name.contains('.')) && !is_unnamed
    {
        get_go_category(name, module)
    } else if [name, module].iter().any(|text| text.contains("node_modules/")) {
        Category::Library
    } else if name.contains("node:") && !name.contains("node::")
        || module.starts_with("node:")
        || file_name.starts_with('[')
        || module.starts_with("/memfd:") && is_unnamed
    {
        Category::Runtime
    } else if has_extension(&[".dll", ".exe"]) && name.contains('.') && !is_unnamed {
        get_namespace_category(name, get_file_name(module), process)
    } else if is_native_module(module, &file_name) {
        get_native_category(name, module, &file_name, process)
    } else if is_unnamed {
        Category::Runtime
    } else if name.contains("::") || !name.contains(['.', '/']) {
        get_symbol_category(name)
    } else if is_go_standard_package(name) {
        get_go_category(name, module)
    } else {
        get_namespace_category(name, module, process)
    }
}

fn is_go_process(process: &ProcessInfo) -> bool {
    process.runtime == Some(Runtime::Go)
}

fn is_native_module(module: &str, file_name: &str) -> bool {
    let is_jit_or_script =
        [".map", ".js", ".mjs", ".jar"].iter().any(|end| file_name.ends_with(end));
    !is_jit_or_script
        && (module.starts_with('/')
            || [".so", ".dll", ".exe"].iter().any(|part| file_name.contains(part)))
}

fn get_native_category(name: &str, path: &str, file_name: &str, process: &ProcessInfo) -> Category {
    let is_shared_library = file_name.contains(".so") || file_name.ends_with(".dll");
    let is_system_library = is_shared_library
        && (!path.starts_with('/')
            || starts_with_any(path, SYSTEM_LIBRARY_DIRECTORIES)
            || starts_with_any(file_name, NATIVE_LIBRARIES));
    if starts_with_any(file_name, NATIVE_RUNTIMES) {
        Category::Runtime
    } else if is_system_library || process.runtime.is_some() {
        // In a managed process, the code to fix is the method that calls into native code.
        Category::Library
    } else if is_go_standard_package(name) {
        get_go_category(name, "")
    } else {
        get_symbol_category(name)
    }
}

/// Classifies a C, C++ or Rust function, which may be linked statically.
fn get_symbol_category(name: &str) -> Category {
    // A demangled name can start with a return type, or with `<` in a Rust trait method.
    let before_arguments =
        name.trim_start_matches(['<', '&']).split(['<', '(']).next().unwrap_or_default();
    let path = before_arguments.split(" as ").next().unwrap_or_default().trim_end();
    let path = path.rsplit(' ').next().unwrap_or_default();
    if starts_with_any(path, RUNTIME_SYMBOL_PREFIXES)
        || starts_with_any(name, &["operator new", "operator delete"])
        || contains_word(C_LIBRARY_FUNCTIONS, path)
        || name.ends_with("@plt")
    {
        Category::Runtime
    } else if starts_with_any(path, LIBRARY_SYMBOL_PREFIXES) {
        Category::Library
    } else {
        Category::Application
    }
}

/// Classifies a .NET or JVM method.
fn get_namespace_category(name: &str, module: &str, process: &ProcessInfo) -> Category {
    static RUNTIME: LazyLock<WordSet> =
        LazyLock::new(|| RUNTIME_NAMESPACES.split_whitespace().collect());
    static LIBRARIES: LazyLock<WordSet> =
        LazyLock::new(|| LIBRARY_NAMESPACES.split_whitespace().collect());
    let name = name.replace('/', ".");
    let is_in = |namespaces: &WordSet| {
        [name.as_str(), module].iter().any(|text| {
            let mut separators = text.match_indices(['.', '+']).take(MAX_NAMESPACE_DEPTH);
            separators.any(|(end, _)| namespaces.contains(&text[..end]))
        })
    };
    let assembly = module.strip_suffix(".dll").or(module.strip_suffix(".exe"));
    // The assemblies of an application usually share the first part of their names.
    let [assembly_root, process_root] =
        [assembly, process.name.as_deref()].map(|name| name?.split('.').next());
    let is_own_assembly = match assembly_root {
        None => false,
        Some("System" | "Microsoft") => assembly == process.name.as_deref(),
        Some(_) => assembly_root == process_root,
    };
    if GENERATED_CODE_MARKERS.iter().any(|marker| name.contains(marker)) {
        Category::Runtime
    } else if is_own_assembly && !name.starts_with("System.") {
        Category::Application
    } else if is_in(&RUNTIME) {
        Category::Runtime
    } else if is_in(&LIBRARIES) {
        Category::Library
    } else {
        Category::Application
    }
}

fn get_go_category(name: &str, source_path: &str) -> Category {
    let is_dependency = source_path.contains("@v") || source_path.contains("vendor/");
    if starts_with_any(name, &["runtime.", "runtime/", "internal/", "syscall.", "type:", "go:"])
        || !name.contains('.')
    {
        Category::Runtime
    } else if name.starts_with("main.") {
        Category::Application
    } else if is_dependency || is_go_standard_package(name) || starts_with_any(name, GO_LIBRARIES) {
        Category::Library
    } else {
        Category::Application
    }
}

fn is_go_standard_package(name: &str) -> bool {
    name.split_once(['.', '/']).is_some_and(|(package, rest)| {
        // A reversed domain such as `io.netty.Channel.read` is a Java package.
        let is_java = name[package.len()..].starts_with('.')
            && rest.starts_with(|c: char| c.is_ascii_lowercase())
            && rest.matches('.').count() >= 2
            && !rest.contains(".func");
        contains_word(GO_STANDARD_PACKAGES, package) && !is_java
    })
}

fn get_python_category(path: &str) -> Category {
    let top_level_module = path.split(['/', '.']).next().unwrap_or_default();
    if let Some((_, package_path)) = path.rsplit_once("-packages/") {
        // An application is often installed as a package too, so only known packages are libraries.
        let package = package_path.split(['/', '.']).next().unwrap_or_default();
        let is_library = contains_word(PYTHON_LIBRARIES, package) || package.starts_with('_');
        if is_library { Category::Library } else { Category::Application }
    } else if path.contains("/lib/python")
        || path.starts_with('<')
        || contains_word(PYTHON_STANDARD_MODULES, top_level_module)
    {
        Category::Runtime
    } else if contains_word(PYTHON_LIBRARIES, top_level_module) {
        Category::Library
    } else {
        Category::Application
    }
}

fn starts_with_any(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

fn contains_word(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|candidate| candidate == word)
}
