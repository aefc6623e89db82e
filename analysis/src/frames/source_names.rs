//! Maps the names that compilers and JIT compilers generate to the method in the source code.

/// Returns `None` if `name` needs no change.
pub(super) fn find_source_name(name: &str) -> Option<String> {
    let source_name = if let Some(function) = strip_v8_tier(name) {
        function.to_owned()
    } else if let Some((class, lambda)) = name.split_once(".lambda$") {
        match lambda.split_once('$') {
            // The lambdas of an entry point are unrelated to each other.
            Some(("main", index)) => format!("{class}.main.lambda{index}"),
            _ => format!("{class}.{}", lambda.split('$').next()?),
        }
    } else if let Some((class, _)) = name.split_once("$$Lambda") {
        // The rest is an address, which differs between processes.
        format!("{class}$$Lambda.{}", name.rsplit('.').next()?)
    } else if let Some((function, tag)) = name.split_once("[abi:") {
        format!("{function}{}", tag.split_once(']')?.1)
    } else if name.contains("[...]") {
        name.replace("[...]", "")
    } else if name.contains('`') || name.contains(".<") || name.contains("+<") {
        find_dotnet_source_name(name)?
    } else {
        return None;
    };
    Some(source_name).filter(|source_name| source_name != name && !source_name.is_empty())
}

fn strip_v8_tier(name: &str) -> Option<&str> {
    let function = name.strip_prefix("JS:").or_else(|| name.strip_prefix("LazyCompile:"))?;
    Some(function.trim_start_matches(['*', '~', '^', '+']))
}

/// The C# compiler names a generated member `<Owner>KIND__Suffix`, where `KIND` is `d` for a state
/// machine, `b` for a lambda and `g` for a local function. `Owner` can itself be a generated name.
fn find_dotnet_source_name(name: &str) -> Option<String> {
    if name.contains("::") || name.contains(" (") {
        // C++, Rust or Python.
        return None;
    }
    let name = remove_generic_arguments(name);
    let Some(start) = [".<", "+<"].iter().filter_map(|marker| name.find(marker)).min() else {
        return Some(name);
    };
    let (class, mut member) = (&name[..start], &name[start + 1..]);
    // A closure class, such as `<>c__DisplayClass3_0`, has no owner.
    while member.starts_with("<>") {
        member = &member[member.find(['.', '+'])? + 1..];
    }
    let method = get_owner_name(member, 0)?;
    let is_state_machine = name.as_bytes()[start] == b'+' && member.ends_with(".MoveNext");
    let is_function = !member.rsplit('>').next()?.contains('.');
    Some(if is_state_machine || is_function { format!("{class}.{method}") } else { name.clone() })
}

fn get_owner_name(member: &str, nesting_depth: usize) -> Option<String> {
    const MAX_NESTING_DEPTH: usize = 4;
    if !member.starts_with('<') {
        return Some(member.to_owned());
    }
    let end = member.rfind('>').filter(|_| nesting_depth < MAX_NESTING_DEPTH)?;
    if end + 1 == member.len() {
        // A JVM constructor, such as `<init>`.
        return None;
    }
    let (owner, suffix) = (get_owner_name(&member[1..end], nesting_depth + 1)?, &member[end + 1..]);
    // Top-level statements are one method, `<Main>$`, whose lambdas are unrelated to each other.
    let is_top_level = &member[1..end] == "<Main>$";
    Some(match (suffix.strip_prefix("g__"), suffix.strip_prefix("b__")) {
        (Some(local), _) if is_top_level => local.split('|').next()?.to_owned(),
        (Some(local), _) => format!("{owner}.{}", local.split('|').next()?),
        (_, Some(index)) if is_top_level || &member[1..end] == "Main" => {
            format!("Main.lambda{}", index.rsplit('_').next()?)
        }
        _ => owner,
    })
}

/// Turns ``List`1[System.__Canon].Add`` into `List.Add`.
fn remove_generic_arguments(name: &str) -> String {
    let (mut result, mut depth, mut is_in_arity) = (String::new(), 0_usize, false);
    for c in name.chars() {
        is_in_arity = c == '`' || (is_in_arity && c.is_ascii_digit());
        match c {
            '[' => depth += 1,
            ']' => depth = depth.saturating_sub(1),
            _ if depth == 0 && !is_in_arity => result.push(c),
            _ => {}
        }
    }
    result
}
