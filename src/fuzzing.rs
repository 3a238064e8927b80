extern crate self as mortarmq;

mod auth;
mod commands;
mod config;
#[doc(hidden)]
pub mod listener;
mod observe;
