//! A recipe defines how to run one tool. A host has the built-in ones and those in `recipes_dir`.

pub mod built_in;
mod format;
mod library;
#[cfg(windows)]
pub mod perfview_fallback;
mod resolve;
#[cfg(test)]
mod tests;

pub use format::Recipe;
pub use library::{
    build_catalog, check_recipe, describe_unmatched_globs, diagnose_recipes, find_recipe,
    list_built_in_recipes,
};
pub use resolve::PlanRequest;
