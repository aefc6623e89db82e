//! Gives each frame its source method's name and a category, so that findings name application code.

mod categories;
mod demangle;
mod known_code;
mod source_names;

use wildmatch::WildMatch;

use crate::{
    model::{Category, Metric, ProcessInfo, get_file_name},
    read::Recording,
};

pub(crate) struct ClassifiedFrame {
    /// `None` if the recorded name is the source name.
    pub source_name: Option<String>,
    pub category: Category,
}

/// Applies the user's `app_code` globs before the built-in rules.
pub(crate) struct FrameClassifier {
    included: Vec<WildMatch>,
    excluded: Vec<WildMatch>,
}

impl FrameClassifier {
    pub fn new(app_code: &[String]) -> Self {
        let (mut included, mut excluded) = (Vec::new(), Vec::new());
        for glob in app_code {
            match glob.strip_prefix('!') {
                Some(glob) => excluded.push(WildMatch::new(glob)),
                None => included.push(WildMatch::new(glob)),
            }
        }
        Self { included, excluded }
    }

    /// Returns one entry for each `NameId` of the recording's profile.
    pub fn classify_frames(&self, recording: &Recording) -> Vec<ClassifiedFrame> {
        let profile = &recording.profile;
        let mut is_type_name = vec![false; profile.get_name_count()];
        for metric in Metric::ALL.into_iter().filter(|metric| metric.is_typed()) {
            for (stack, _) in profile.iter_weighted_stacks(metric) {
                is_type_name[profile.stacks()[stack].name] = true;
            }
        }
        let classify_frame = |(id, is_type_name): (usize, bool)| {
            let name = profile.get_name(id);
            if is_type_name {
                return ClassifiedFrame { source_name: None, category: Category::Runtime };
            }
            let source_name =
                demangle::demangle_symbol(name).or_else(|| source_names::find_source_name(name));
            let name = source_name.as_deref().unwrap_or(name);
            let category = self.get_category(name, profile.get_module(id), &recording.process);
            ClassifiedFrame { source_name, category }
        };
        is_type_name.into_iter().enumerate().map(classify_frame).collect()
    }

    fn get_category(&self, name: &str, module: &str, process: &ProcessInfo) -> Category {
        let matches_any = |globs: &[WildMatch]| {
            let texts = [name, module, get_file_name(module)];
            globs.iter().any(|glob| texts.iter().any(|text| !text.is_empty() && glob.matches(text)))
        };
        let default_category = categories::get_default_category(name, module, process);
        if matches_any(&self.excluded) {
            default_category.max(Category::Library)
        } else if matches_any(&self.included) {
            Category::Application
        } else if self.included.is_empty() {
            default_category
        } else {
            default_category.max(Category::Library)
        }
    }
}
