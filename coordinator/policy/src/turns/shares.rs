//! How a GPU's time divides among apps that all want it.

use super::Terms;
use gpushare_protocol::settings::Priority;

/// What each class below the highest one present keeps.
pub const CLASS_MINIMUM: f64 = 0.05;

/// The part of `own`, from 0 to 1, where `others` want the GPU too: by class, then equally among
/// the class's users, then by weight among the user's apps.
pub fn share<'a>(own: &Terms, others: impl Iterator<Item = &'a Terms>) -> f64 {
    let mut is_present = [false; Priority::High as usize + 1];
    let (mut users, mut weights) = (Vec::new(), own.weight.0 as f64);
    for other in others {
        is_present[other.priority as usize] = true;
        if other.priority != own.priority {
            continue;
        }
        if other.user == own.user {
            weights += other.weight.0 as f64;
        } else if !users.contains(&other.user) {
            users.push(other.user);
        }
    }
    let (below, rest) = is_present.split_at(own.priority as usize);
    let class = if rest[1..].contains(&true) {
        CLASS_MINIMUM
    } else {
        1.0 - CLASS_MINIMUM * below.iter().filter(|present| **present).count() as f64
    };
    class / (users.len() + 1) as f64 * own.weight.0 as f64 / weights
}
